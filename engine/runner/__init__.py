"""Loads a model, and runs steps on the device."""
