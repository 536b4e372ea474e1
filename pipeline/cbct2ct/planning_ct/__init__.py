"""What the planning CT lends to a synthetic CT: its values, and the body beyond the CBCT's field."""
