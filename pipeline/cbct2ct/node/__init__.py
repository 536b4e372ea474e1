"""The DICOM node: objects come in, `course` runs on what is complete, and the results go out."""
