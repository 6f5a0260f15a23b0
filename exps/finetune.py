"""Fine-tuning on your own data: detector train -f exps/finetune.py -c pretrained"""

from detector.exp import S


class Exp(S):
    data_dir = "datasets/bccd"  # Any layout in datasets/README.md. The classes come from the data.
    input_size = (480, 640)
    max_epoch = 30
