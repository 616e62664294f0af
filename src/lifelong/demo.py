"""`python -m lifelong.demo` compares the default method with fine-tuning on handwritten digits, without downloads."""

import logging

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from lifelong.learner import Learner


def main() -> None:
    """Learn two digits at a time, and print the accuracy on the first two and on all that have been learned."""
    x, test_x, y, test_y = train_test_split(*load_digits(return_X_y=True), random_state=0)
    learners = Learner(), Learner("finetune")
    print("Handwritten digits are learned two at a time, and no training row is stored. Test accuracy:\n")
    print(f"{'':16}{'lifelong':^24}{'naive fine-tuning':^24}".rstrip())
    print(f"{'after learning':16}" + f"{'0 and 1':>10}{'all so far':>12}  " * len(learners))
    for first_digit in range(0, 10, 2):
        is_new, is_seen = np.isin(y, [first_digit, first_digit + 1]), test_y <= first_digit + 1
        line = f"{first_digit} and {first_digit + 1}".ljust(16)
        for learner in learners:
            learner.learn(x[is_new], y[is_new])
            is_correct = np.array(learner.predict(test_x)) == test_y
            line += f"{is_correct[test_y <= 1].mean():>10.1%}{is_correct[is_seen].mean():>12.1%}  "
        print(line.rstrip())


if __name__ == "__main__":
    logging.getLogger("lifelong").setLevel(logging.ERROR)  # the warning that finetune forgets would split the table
    main()
