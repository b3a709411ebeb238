"""Offline work: simulate policies and evaluate them on logs."""
