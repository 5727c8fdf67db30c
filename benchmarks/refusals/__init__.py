"""Measures how often the OOD detector refuses ordinary inputs under common training habits."""
