"""Ways to read and rewrite Relax and TIR that the passes share."""
