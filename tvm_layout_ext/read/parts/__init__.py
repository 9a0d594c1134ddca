"""What both readers build from Relax operators, for any extents, fixed or free."""
