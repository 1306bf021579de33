"""transformers: builds its models from configs, and learns how it stores their tensors.

Terms:

- A *live* tensor is one that a model has in memory. A *stored* tensor is one that its files have.
- A *conversion* is transformers' rule for making live tensors from stored ones as it loads. It may
  rename them, stack the experts of a layer, or transpose.

pydist's logical tensors are the stored ones, and pydist keeps no table of conversions. `mapping`
runs transformers' own loader under the tracer, on a copy of the model that has no values, and so
learns which elements of which stored tensors make up each live one.

`config` builds a model on the meta device from its config.json, and gives the config that a model
would save. `same_function` compares two configs once transformers has filled in their defaults.
`prediction` names the tensors of an `MtpModel`, for which transformers has no way to save.
"""
