"""What `--train-on` gives loss to, under MOSS markup and chat templates alike."""

from packer.choices import TrainOn
from packer.kinds import ASSISTANT, TRAINED


def code_of(role: int, train_on: TrainOn, is_context: bool) -> int:
    """Context is what only `all` trains: system text, tool results, and answers that the record mutes."""
    trained = train_on == "all" or (not is_context and (role == ASSISTANT or train_on == "dialogue"))
    return role | TRAINED * trained
