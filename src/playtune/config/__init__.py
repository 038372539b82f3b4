"""Recipes, profiles and flags, resolved into one frozen set of settings."""
