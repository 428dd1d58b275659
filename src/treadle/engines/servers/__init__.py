"""SGLang and vLLM. A `replica` runs each server as a `process` and drives it as an `engine`, in the server's `api`.

Weights reach a replica as they would the built-in engine's, and wait in a staging buffer on its device. The files in
`guest` run inside the server, through its own extension points, and load them from there.
"""
