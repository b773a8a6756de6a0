"""The run directory: its layout, its format versions, its curves and its export."""
