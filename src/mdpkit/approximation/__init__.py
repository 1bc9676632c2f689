"""The linearly relaxed approximate linear program (Lakshminarayanan, Bhatnagar and Szepesvári, 2018)."""
