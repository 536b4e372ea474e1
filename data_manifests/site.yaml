# Copy these from the planning CT scanner's entry in your planning system.
format_version: 1
manufacturer: Philips
model: Brilliance Big Bore
station: CTSIM1
kvp: 120
# What the plan must still meet: a list, or the name of a CSV file such as goals.csv.
goals:
  - PTV D95 > 95%
aliases:
  Cord: [SpinalCord, Myelon]
# Where no goal applies, replanning deserves a look past these changes in dose.
target_limit_percent: 3
organ_limit_percent: 5
# What a monitor unit gives at the dose maximum, at the isocentre of a 10 cm field.
cgy_per_mu: 1
# Whether the pages name the patient.
show_names: yes
# Your tolerances for `cbct2ct commission`. docs/commissioning.md lists them all.
commissioning:
  soft_tissue_hu: 20
  gamma: 2%/2 mm
  gamma_pass_percent: 95
# For `cbct2ct serve`. As it stands, only this machine can call, and nothing is sent.
node:
  ae_title: CBCT2CT
  port: 11112
  # address: 10.0.4.7
  # callers:
  #   - {ae_title: TRUEBEAM1, address: 10.0.4.21}
  # destinations:
  #   - {ae_title: ARIA, address: 10.0.4.5, port: 104}
