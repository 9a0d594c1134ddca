"""Reading and building TIR. Nothing here knows a target."""
