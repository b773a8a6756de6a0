# Summarisation with t5-small, on records with `article` and `highlights` such as CNN/DailyMail's.
seed_everything: 0
model:
  class_path: Seq2SeqModule
  init_args:
    pretrained: google-t5/t5-small
    lr: 3e-4
    generation: {num_beams: 4, no_repeat_ngram_size: 3}
    scorers: []
    metrics:
      rouge:
        class_path: relit.metrics.ROUGE
        init_args: {stem: true}
data:
  class_path: Seq2SeqDataModule
  init_args:
    train: hf:abisee/cnn_dailymail:3.0.0:train
    val: hf:abisee/cnn_dailymail:3.0.0:validation[:1000]
    test: hf:abisee/cnn_dailymail:3.0.0:test
    columns: {source: article, target: highlights}
    prefix: "summarize: "
    max_source_length: 512
    max_target_length: 128
    batch_size: 8
trainer:
  default_root_dir: runs/summarization
  max_epochs: 1
  accumulate_grad_batches: 4
  gradient_clip_val: 1.0
  callbacks:
    - class_path: MinLRCosine
      init_args: {warmup_ratio: 0.05, min_lr: 3e-5}
