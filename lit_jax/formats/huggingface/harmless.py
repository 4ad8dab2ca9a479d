"""Keys in Hugging Face's files that cannot change a tower's features, as shell patterns."""

# config.json
_RECORDS = """
    _* architectures model_type transformers_version *_version dtype torch_dtype name_or_path model_name finetuning_task
    transformers.js_config unsloth_* tokenizer_class processor_class language languages
"""
_TRAINING = """
    *dropout* drop_path_rate layerdrop initializer_* layerscale_value logit_scale_init_value gradient_checkpointing
    pos_embed_shift pos_embed_jitter pos_embed_rescale use_mask_token sinusoidal_pos_embds
"""
_HOW_TO_RUN = """
    use_cache return_dict output_attentions output_hidden_states output_past torchscript use_bfloat16 tf_legacy_loss
    chunk_size_feed_forward attn_implementation deterministic_flash_attn reference_compile repad_logits_with_grad
    xla_device
"""
_HEADS = """
    id2label label2id num_labels problem_type classifier_* pooler_* summary_* tie_* decoder_* num_decoder_layers
    scale_decoder_outputs is_encoder_decoder sparse_prediction sparse_pred_ignore_index encoder_stride projection_dim
    projection_size sbert_ce_default_activation_function sentence_transformers
    out_features out_indices stage_names apply_layernorm reshape_hidden_states
"""
_GENERATION = """
    *_token_id *_token_ids *suppress_tokens bad_words_ids *_penalty *no_repeat_ngram_size do_sample early_stopping
    max_length min_length num_beams num_beam_groups num_return_sequences output_scores prefix remove_invalid_values
    return_dict_in_generate task_specific_params temperature top_k top_p typical_p
"""
_LEFT_BY_CONVERTERS = "directionality n_positions model_max_length max_seq_length conv_layer stem_type"
MODEL = _RECORDS + _TRAINING + _HOW_TO_RUN + _HEADS + _GENERATION + " " + _LEFT_BY_CONVERTERS

# preprocessor_config.json. Images are always RGB here, and all of one size.
PROCESSOR = """
    _* *processor_class *processor_type feature_extractor_type do_convert_rgb data_format input_data_format device
    disable_grouping return_tensors *reduce_labels do_pad image_seq_length chat_template
"""

# tokenizer_config.json: where it came from, decoding, batching, and options that AutoTokenizer does not read either.
TOKENIZER = """
    _* *_file name_or_path is_local local_files_only backend processor_class from_slow use_fast legacy *_version
    chat_template use_default_system_prompt clean_up_tokenization_spaces spaces_between_special_tokens errors
    trim_offsets max_length stride truncation truncation_strategy padding pad_to_multiple_of pad_token_type_id
    padding_side model_input_names do_basic_tokenize never_split add_bos_token add_eos_token keep_accents
    do_lower_case strip_accents tokenize_chinese_chars add_prefix_space extra_ids unk_id
"""
