# The data path is relative to tests/clients, where lm-eval runs. The questions are model-written.
task: facts_choice
dataset_path: json
dataset_kwargs: {data_files: {test: lmeval/facts.jsonl}}
test_split: test
output_type: multiple_choice
doc_to_text: question
doc_to_choice: choices
doc_to_target: answer
metric_list: [{metric: acc}]
