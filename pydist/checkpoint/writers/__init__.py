"""Writes a layout's weights as a Hugging Face folder, for saves, training states and conversions.

Terms:
    writer: A rank that writes files. At most 64 of a layout's ranks are writers.
    shard: One safetensors file. It has one writer, and holds whole tensors.
    batch: As many bytes of its shards as a writer holds at a time.
    wave: One reshard, which fills the next batch of every writer.
    aux files: What is saved beside the tensors: config.json, the generation config, custom code.
    flaw: A NaN or an infinity in a tensor.

`write_folder` (folder.py) shows a whole save:

1. review.py refuses a save that would lose what the folder holds, or that would not open as it was
   saved. states.py knows which training states this process may replace.
2. Rank 0 locks the folder, and makes a hidden `TempDir` in it (temp_dir.py).
3. schedule.py divides the tensors into shards and batches, in the same way on every rank. shards.py
   then runs the waves. While the disk takes one batch, its writer scans that batch for flaws
   (flaws.py) and the ranks fill the next. No rank ever holds the whole model.
4. Rank 0 runs a `Commit` (commit.py), which switches readers from the old checkpoint to the new.
   In a bucket, bucket.py takes the place of both the hidden folder and that commit.

removal.py removes a whole folder. aux_files.py and casting.py decide what the files will hold,
before any of this begins.
"""
