"""Lengths to steps, ranks and rows. Start reading at planner.py.

balance.py is the command. Only it, reading.py, writing.py, resume.py and advice.py touch files.

| Word | Is |
|---|---|
| item | what moves as one: a sample, a pair, or all the samples of a group |
| block | the items that are planned at once |
| cost | what an item weighs: its tokens, or its flops |
| part | the items of one rank in one step. `parts[item]` is `step * dp + rank` |
| load | the cost of a part |
| total | the sum of one rank's loads over all steps |
| space | the tokens that a row can still take |
"""
