"""Conversations to drafts: text, and who wrote each span of it. What has loss is decided later, by the policy.

Start reading at template.py, the full path, which decides every span. What it knows of a template is learnt once, in
dialect.py, prompt.py and syntax.py. sandbox.py and compiler.py run Jinja, within the limits of bounds.py.

quick.py puts two quicker ways before it: replay.py with places.py, and mould.py with watcher.py.
written.py is for markup that a record has written itself. moss.py and plain.py need no template.
"""
