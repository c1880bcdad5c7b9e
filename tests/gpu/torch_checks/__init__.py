"""Checks of unmodified PyTorch with Ferry preloaded.

The launcher (__main__, plan, launch, verdicts) never imports PyTorch, which takes seconds. The ranks run
`worker`, which calls the cases of the other modules by name.
"""
