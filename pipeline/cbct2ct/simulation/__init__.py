"""Generated patients, and a randomised model of a CBCT scanner."""
