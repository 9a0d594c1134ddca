"""`explain`: what was converted, what was not, and why."""
