"""Files to conversations. The way of one record:

    sources.py   what the user named becomes a list of sources, with the help of files.py and splits.py
    chunks.py    the driver cuts the sources into chunks, and a worker parses a chunk into records
    records.py   a record becomes a conversation: at once if it is a usual one, and else through layouts.py
    edits.py     --strip and --system change it

chunks.py reads JSON Lines itself. It hands other formats to documents.py, sheets.py and tables.py, which share
portions.py.

layouts.py has the table of layouts. They take values from fields.py, under the spellings in keys.py, and add messages
to transcript.py. messages.py, parts.py, tools.py, images.py, loss.py and columns.py each read one kind of field.
unread.py and verdicts.py judge those that are left, and unknown.py a record that no layout knows. moss.py,
pretokenized.py and preferences.py read the records that are no plain conversations.
"""
