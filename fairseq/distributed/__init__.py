"""Multi-device execution: process launch, rank placement and collective operations."""
