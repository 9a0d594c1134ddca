"""What the import registers in TVM: layout rules, precision policies and repairs."""
