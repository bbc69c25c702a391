"""Carries requests through a Plan: admission, scheduling, batching, supervision and metrics."""
