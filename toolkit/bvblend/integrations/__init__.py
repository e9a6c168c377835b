"""BV-Blend and the verifiers inside other trainers. `trl` and `verl` each need their extra."""
