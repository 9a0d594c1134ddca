"""Precision conversion: one table of policies, and the AutoCast pass that reads them."""
