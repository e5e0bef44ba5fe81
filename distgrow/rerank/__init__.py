"""DCDR: reranking short lists by discrete conditional diffusion.

lists, list_history, vocabulary, storage   logged lists, their users' earlier events, and the table's rows
layout, inputs, batches                    lists as padded tensors
operation, permutation, cycles, tokens     the two forward processes
model, encoder, denoiser, evaluator        the network, made of `layers`
search, ordering, metrics                  beam search, and its use and evaluation on whole sets of lists
task, defaults, reranker                   training, and the trained reranker
"""
