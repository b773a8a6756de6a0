# Overlay: stream seven domains by weight; data.train is the folder or URL that holds them.
data:
  init_args:
    streaming: true
    mixture:
      cc: 0.67
      c4-rp: 0.15
      book: 0.045
      github: 0.045
      wiki: 0.045
      arxiv: 0.025
      stackexchange: 0.02
    epoch_size: 1000000
