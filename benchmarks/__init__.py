"""Measurements beside the alternatives: python -m benchmarks --help"""
