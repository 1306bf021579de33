"""Publishes a trainer's weights to a folder or a bucket, for engines that fetch them: `Publisher`.

Terms:
    place: The folder or the object store's URL that one run publishes to.
    version: The weights of one step. It exists once its *manifest* has been written.
    anchor: A version's copy of the whole model, as an ordinary Hugging Face folder.
    patch: What leads from the version before to this one. Most versions have only a patch.
    line: The versions of a run and of those that it has resumed. A resumed run *drops* the
        versions that a dead run had published beyond its save, and begins with an anchor.
    writer: A rank that keeps a *shard* of the model in host memory, as whole tensors, and writes
        the files for it.

One publish:
1. Rank 0 checks that nobody else has published since (`committer`), and that the files on which a
   patch would depend are still there (`watch`). It names the version's folder.
2. The ranks reshard the live weights to the writers, one wave at a time. Each writer compares what
   arrives with its shard, and records the pages that have changed (`share`).
3. The ranks agree that the weights are finite, and on whether to write a patch, an anchor or both.
4. Each writer writes its files, which no reader knows of yet.
5. Rank 0 checks that it sees them all, and creates the manifest (`commit`). That fails if the
   manifest exists, so two publishers cannot both make the next version.
6. Rank 0 prunes the versions that are no longer kept (`pruning`).

A writer's changes pile up until a version is confirmed, so after a failure the next patch has both
steps. The format is in `checkpoint.formats.versions`.
"""
