"""The facts of a job: ranks, devices, samples. Nothing here reads the environment."""
