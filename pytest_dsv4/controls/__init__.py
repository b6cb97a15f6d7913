"""Negative controls, each the reference with one fault, and legal variants, odd but right."""
