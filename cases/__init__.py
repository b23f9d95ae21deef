"""The conformance cases, one file to a topic.

A case is a function that states one rule. Its docstring gives the rule, and then a hint on how to keep it:

    def test_plain(cell):
        '''F.linear multiplies by the transposed weight.'''
        cell.assert_matches_dense(F.linear, cell.dense(8, 128), cell.subclass(128, 128))

It runs first on plain tensors with the subject's values, and then on the subject, in each mode and dtype.

A case is general, unless its file's `USES` or its `@part_of` names the uses that it belongs to. A case that passes a
gradient must say so, since an inference-only subclass promises none. Each use has a topic of its own name, which
holds all its `essential` cases: those that do the job from end to end, and so decide whether it works.
"""
