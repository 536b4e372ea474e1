# Copy these from the planning CT scanner's entry in your planning system.
format_version: 1
manufacturer: Philips
model: Brilliance Big Bore
station: CTSIM1
kvp: 120
