"""Write the sample data again: python sample_data/generate.py. The sentences are model-written, the facts made up."""

import csv
import json
import random
from pathlib import Path

from PIL import Image, ImageDraw

INSTRUCTION = (
    "You are a patient helper for gardeners, cooks and travellers.\n"
    "- Answer in the language of the question.\n"
    "- Tools: Calculate(expression), Search(query).\n"
)
ENGLISH = {
    "topics": ["a balcony herb garden", "a week of cheap dinners", "a cycling trip", "a first sourdough loaf",
               "a small library", "a move to a new flat", "a birthday picnic", "a winter hike"],
    "asks": ["How should I start on {topic}?", "What do people get wrong about {topic}?",
             "I have {n} days for {topic}. What is the plan?", "Can you give me a checklist for {topic}?"],
    "steps": ["Write down what you already own, so that you buy nothing twice.",
              "Set aside {n} minutes on the first day and no more.",
              "Keep a tenth of the budget back for surprises.",
              "Try it at a small size first, and note what took longest.",
              "Ask someone who did it last year what they would skip.",
              "Check the weather {n} hours ahead, and have a second plan ready.",
              "Label each box with the date; you will not remember it.",
              "Stop while it is still fun 🙂 and go on tomorrow.",
              "Compare {n} prices before you settle on one.",
              "Put the heavy work early in the day, when you are fresh."],
    "sum": ("For {topic} I need {a} items at {b} each. What is the total?", "That is a product, so I will compute it.",
            "The total is {total}."),
    "search": ("Look up some advice on {topic}.", "I should search before I answer.", "Here is what I found."),
}  # fmt: skip
CHINESE = {
    "topics": ["阳台菜园", "一周的家常菜", "骑行旅行", "第一次做馒头", "整理书房", "搬家", "生日野餐", "冬季徒步"],
    "asks": ["{topic}应该从哪里开始？", "关于{topic}，常见的错误有哪些？", "我有{n}天时间准备{topic}，该怎么安排？",
             "请给我一份{topic}的清单。"],
    "steps": ["先列出已有的东西，免得重复购买。", "第一天只花{n}分钟，不要贪多。", "留出一成预算，以备不时之需。",
              "先小规模试一次，记下最费时的环节。", "问问去年做过的人，哪些步骤可以省略。",
              "提前{n}小时查看天气，并准备备用方案。", "每个箱子都写上日期。", "趁还有兴致就收工，明天再继续。",
              "比较{n}家的价格再做决定。", "把重活放在上午，那时精力最好。"],
    "sum": ("{topic}需要{a}件东西，每件{b}元，一共多少钱？", "这是乘法，我用计算器来算。", "一共是{total}元。"),
    "search": ("帮我查一下{topic}的建议。", "我应该先搜索再回答。", "以下是我查到的内容。"),
}  # fmt: skip
SHRUGS = ["That depends.", "There are many ways to do it.", "You will work it out.", "Try looking it up online."]


def make_turn(rng, words, topic):
    """Question, thoughts, command, result and reply."""

    def steps(count):
        return [rng.choice(words["steps"]).format(n=rng.randint(2, 48)) for _ in range(count)]

    advice = "\n".join(f"{n}. {step}" for n, step in enumerate(steps(rng.choice([1, 2, 3, 5, 8])), 1))
    kind = rng.choice(["plain", "plain", "sum", "search"])
    if kind == "plain":
        return rng.choice(words["asks"]).format(topic=topic, n=rng.randint(2, 30)), None, None, None, advice
    a, b = rng.randint(2, 99), rng.randint(2, 99)
    question, thoughts, reply = (text.format(topic=topic, a=a, b=b, total=a * b) for text in words[kind])
    if kind == "sum":
        return question, thoughts, f'Calculate("{a}*{b}")', str(a * b), reply
    found = "\n".join(f"<|{n}|>: {' '.join(steps(2))}" for n in (1, 2, 3))
    return question, thoughts, f'Search("{topic}")', found, f"{reply}\n{advice}"


def make_turns(rng, most):
    words = rng.choice([ENGLISH, ENGLISH, CHINESE])
    topic = rng.choice(words["topics"])
    return [make_turn(rng, words, topic) for _ in range(min(most, rng.choice([1, 1, 2, 2, 3, 4, 6, 10])))]


def moss_record(rng):
    chat = {
        f"turn_{number}": {
            "Human": f"<|Human|>: {question}<eoh>\n",
            "Inner Thoughts": f"<|Inner Thoughts|>: {thoughts}<eot>\n",
            "Commands": f"<|Commands|>: {command}<eoc>\n",
            "Tool Responses": f"<|Results|>:\n{command} =>\n{result}\n<eor>\n"
            if command
            else "<|Results|>: None<eor>\n",
            "MOSS": f"<|MOSS|>: {reply}<eom>\n",
        }
        for number, (question, thoughts, command, result, reply) in enumerate(make_turns(rng, 10), 1)
    }
    return {"meta_instruction": INSTRUCTION, "num_turns": len(chat), "chat": chat}


def messages(turns):
    pairs = [(("user", turn[0]), ("assistant", turn[-1])) for turn in turns]
    return [{"role": role, "content": content} for pair in pairs for role, content in pair]


def rollouts(rng, prompt):
    question = rng.choice(ENGLISH["asks"]).format(topic=rng.choice(ENGLISH["topics"]), n=prompt + 2)
    for _ in range(4):
        reply = " ".join(rng.choice(ENGLISH["steps"]).format(n=rng.randint(2, 48)) for _ in range(rng.randint(1, 4)))
        yield {"prompt_id": prompt, "reward": round(rng.random(), 2), "prompt": question, "completion": reply}


def pair(rng, days):
    """The chosen answer has steps to follow. The rejected one has none."""
    question = ENGLISH["asks"][2].format(topic=rng.choice(ENGLISH["topics"]), n=days)
    steps = rng.sample(ENGLISH["steps"], rng.randint(1, 4))
    chosen = " ".join(step.format(n=rng.randint(2, 48)) for step in steps)
    return {"prompt": question, "chosen": chosen, "rejected": " ".join(rng.sample(SHRUGS, rng.randint(1, 3)))}


def faq():
    """Rows under column names that packer does not know. The last two are there to be dropped."""
    asks = ["Any quick tip for {}?", "What is easy to forget about {}?", "What saves time with {}?",
            "What would you do first for {}?", "How do I keep {} simple?"]  # fmt: skip
    questions = [ask.format(topic) for topic in ENGLISH["topics"] for ask in asks]
    rows = [(question, ENGLISH["steps"][n * 7 % 10].format(n=n + 2)) for n, question in enumerate(questions)]
    return [("q", "resp"), *rows, rows[0], ("Can I ask about taxes?", "Please hold the line. " * 12)]


def shapes(folder):
    """Draws each picture, and gives the record about it."""
    folder.mkdir(exist_ok=True)
    for colour in ("red", "green", "blue", "orange"):
        for shape, corners in {"triangle": 3, "square": 4, "hexagon": 6}.items():
            image = Image.new("RGB", (96, 64), "white")
            ImageDraw.Draw(image).regular_polygon((48, 32, 26), corners, fill=colour)
            image.quantize(2).save(folder / f"{colour}-{shape}.png", optimize=True)
            question, answer = "<image>Describe it.", f"Colour: {colour}. Corners: {corners}."
            said = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
            yield {"messages": said, "images": [f"shapes/{colour}-{shape}.png"]}


if __name__ == "__main__":
    rng = random.Random(0)
    for name, records in {
        "moss": [moss_record(rng) for _ in range(256)],
        "chat": [{"messages": messages(make_turns(rng, 3))} for _ in range(128)],
        "rollouts": [record for prompt in range(64) for record in rollouts(rng, prompt)],
        "test_questions": [
            {"question": words["asks"][3].format(topic=words["topics"][2])} for words in (ENGLISH, CHINESE)
        ],
        "pairs": [pair(rng, days) for days in range(2, 66)],
        "shapes": shapes(Path(__file__).with_name("shapes")),
    }.items():
        lines = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
        Path(__file__).with_name(f"{name}.jsonl").write_text(lines, "utf-8")
    with Path(__file__).with_name("faq.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(faq())
