"""Saves a whole training run, and resumes it in any layout: `save_state` and `load_state`.

Terms:
    entry: One item of the mapping that the user gives. Its *kind* is module, optimizer, generator,
        object (anything else with `state_dict` and `load_state_dict`) or plain value.
    moment: A part of an optimizer's state that is shaped like its parameter, such as `exp_avg`.
    scalars: The rest of a parameter's state, such as its step.
    master: An optimizer's float32 copy of a parameter. It is stored as one more moment.
    details: What pydist saves beside an entry's own state, in order to check or complete a load.
    listing: The file `state.json`, which says where each entry is stored.
    arrangement: A digest of which part of a module each rank holds. A load is in the *same layout*
        if that has not changed.

A state is stored in two ways. Whatever is sharded is written as a checkpoint is, by logical name:
one safetensors folder for each module and for each moment. Any layout can read those. Everything
else is packed into small files of values, one for each rank or one for all. The entry "model" is
the *top folder*, an ordinary Hugging Face model, and the rest lies in a subfolder that its index
names. So the commit that replaces the model replaces the whole state.

A save:
1. `modules` checks the entries, and finds each module's layout.
2. `collecting` sorts the entries into folders of tensors and files of values. `moments` gives each
   moment a layout, and `padding` keeps the trained rows that belong to no logical tensor.
   With lora="adapter", `adapters` tells which tensors are a base's, and so are left out.
3. For a background save, `staging` copies the tensors to host memory, and a thread does the rest.
4. `saving` writes the folders, the files and the listing, and commits them.

A load:
1. `modules` does the same as for a save.
2. `loading` opens the folder as a `SavedState`: pydist's own in `saved`, one of DCP's or verl's
   in `foreign`, with `foreign_entries` and `unflattening`, or Megatron's in `foreign_megatron`.
3. `restoring`, `restoring_optimizers` and `restoring_objects` check each entry against what was
   saved, and add the writes that would restore it to a `LoadPlan`. All refusals come here.
4. Once every rank has a plan, `loading` runs the writes.

`manager` keeps a run's steps in folders side by side. `steps` says which are whole, and which go.

`entries` knows the live objects: where an optimizer keeps its state, or how to seed a generator.
The listing and the matching of parameter groups are pure, and lie in `checkpoint.formats`.
"""
