"""PRISM, JANI, DRN, UMB and explicit models, which Storm reads and builds."""
