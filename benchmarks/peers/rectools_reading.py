"""Seconds that pandas and RecTools take from a Parquet log to what SASRec trains on, without imports."""

import json
import sys
import time

import pandas as pd
from rectools import Columns
from rectools.dataset import Dataset
from rectools.models import SASRecModel

if __name__ == "__main__":
    model = SASRecModel()
    began = time.perf_counter()
    log = pd.read_parquet(sys.argv[1]).rename(columns={"timestamp": Columns.Datetime})
    dataset = Dataset.construct(log.assign(**{Columns.Weight: 1.0}))
    constructed = time.perf_counter()
    model.data_preparator.process_dataset_train(dataset)
    print(json.dumps({"dataset": constructed - began, "whole": time.perf_counter() - began}))
