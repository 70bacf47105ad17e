"""Fitting and updating a model. This is the only package that imports skorch."""
