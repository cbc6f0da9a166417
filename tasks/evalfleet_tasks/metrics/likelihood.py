"""The metric that only a task with `method: likelihood` has."""

from evalfleet_tasks.protocols import Item, Metric


class NormalizedAccuracy(Metric):
    """The accuracy of the option with the highest log-likelihood per character."""

    item_fields = ("gold", "prediction_norm")

    def prepare(self) -> None:
        if self.task.method != "likelihood":
            raise ValueError("the metric accuracy_norm needs `method: likelihood`")

    def score_item(self, item: Item) -> float:
        return float(item.prediction_norm == item.gold)
