"""What every training script repeats, written once on top of the shell's collective calls.

Each helper works unchanged in a process that is alone, so that one script serves any size of job.

- collectives.py: `barrier`, `average`, `share` and `is_shared_disk`.
- main_first.py: lets the master do something, such as a download, before the others.
- data_parallel.py: `wrap_ddp`, and `loader`, which gives each rank its samples.
- epochs.py: that loader's sampler, which reshuffles by itself and resumes within an epoch.
"""
