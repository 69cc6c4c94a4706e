"""Inspecting plans: reports, profiles, and running one step at a time."""
