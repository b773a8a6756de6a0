# English to German with t5-small, on parallel text files such as Multi30K's.
seed_everything: 0
model:
  class_path: Seq2SeqModule
  init_args:
    pretrained: google-t5/t5-small
    lr: 3e-4
    label_smoothing: 0.1
    generation: {num_beams: 4}
    scorers: [bleu, chrf]
data:
  class_path: Seq2SeqDataModule
  init_args:
    train: {source: train.en.gz, target: train.de.gz}
    val: {source: val.en.gz, target: val.de.gz}
    test: {source: test_2016_flickr.en.gz, target: test_2016_flickr.de.gz}
    prefix: "translate English to German: "
    max_target_length: 128
    batch_size: 16
trainer:
  default_root_dir: runs/translation
  max_epochs: 3
  gradient_clip_val: 1.0
  callbacks:
    - class_path: MinLRCosine
      init_args: {warmup_ratio: 0.05, min_lr: 3e-5}
