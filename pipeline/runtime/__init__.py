"""Carries requests through a Plan: one worker process for each stage, tensors in shared memory."""
