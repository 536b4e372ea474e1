"""What every layer shares: grids, slices, units, findings and the types of radiotherapy."""
