"""Openings for measuring the ways of generating. Nothing is tuned on them."""

PROMPTS = (
    "Mia found a shiny key under the mat.",
    "The old dog did not want to go outside.",
    "Ben and his sister built a tall tower.",
    "It was raining, so the two frogs",
    "Once there was a fox who liked to sing.",
    "Grandma baked a big cake for",
    "A little boat was lost on the lake.",
    "Tom woke up and saw snow.",
    '"Can I have your ball?" asked Sam.',
    "Deep in the forest lived a shy bear.",
    "Anna had a red kite, but",
    "The farmer's hen laid a blue egg.",
    "One morning, the moon forgot to go to bed.",
    "Max was scared of the dark.",
    "There was a tiny mouse in the kitchen.",
    "At the beach, Lucy dug a hole",
    "The train was late, and everyone",
    "A kind girl shared her lunch with",
    "Once upon a time, a robot wanted a friend.",
    "The cat jumped on the table and",
)
