"""Joins the parts into one job. Owns the event loop and the listeners; never imports torch."""
