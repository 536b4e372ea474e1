# For `prepare`: deform each CT onto its CBCT after the rigid fit.
deformable: true
