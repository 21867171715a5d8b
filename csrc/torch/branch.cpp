#include "branch.h"

#include <ranges>

#include "accumulation.h"
#include "gradients.h"
#include "rows.h"

namespace torchlass::binding {
namespace {

ComposedGradients composed_gradients;

// The positions of the node's tensors. Backward finds them saved there, and more after them.
namespace slot {
constexpr int kLayers = 3;
constexpr int kInput = 0, kResidual = 1, kNormWeight = 2, kNormBias = 3;
constexpr int weight(int layer) { return 4 + 2 * layer; }
constexpr int bias(int layer) { return weight(layer) + 1; }
constexpr int kGiven = weight(kLayers);
constexpr int copy(int layer) { return kGiven + layer; }
constexpr int kStatistics = copy(kLayers), kNormed = kStatistics + 1, kPre = kNormed + 1;
}  // namespace slot

struct BranchSettings {
  int64_t layers;
  std::optional<NormSettings> norm;
  std::string_view activation, config;
  at::ScalarType dtype;
  bool forks, may_join, adds_input;

  bool is_mlp() const { return !activation.empty(); }
  int first_layers() const { return layers - is_mlp(); }

  c10::IValue stored() const {
    const auto [epsilon, offset, centers] = norm.value_or(NormSettings());
    return c10::ivalue::Tuple::create({layers, norm.has_value(), epsilon, offset, centers,
                                       std::string(activation), std::string(config), dtype, forks,
                                       may_join, adds_input});
  }

  static BranchSettings from(const c10::IValue& stored) {
    const c10::ArrayRef<c10::IValue> x = stored.toTupleRef().elements();
    const NormSettings norm{x[2].toDouble(), x[3].toDouble(), x[4].toBool()};
    return {x[0].toInt(),        x[1].toBool() ? std::optional(norm) : std::nullopt,
            x[5].toStringView(), x[6].toStringView(),
            x[7].toScalarType(), x[8].toBool(),
            x[9].toBool(),       x[10].toBool()};
  }

  TwoTensors normalize(const variable_list& tensors, bool for_backward) const {
    const auto [epsilon, offset, centers] = *norm;
    return ops::normalize(tensors[slot::kInput], if_defined(tensors[slot::kNormWeight]),
                          if_defined(tensors[slot::kNormBias]), {}, epsilon, offset, centers, dtype,
                          for_backward);
  }
};

struct BranchForward {
  BranchSettings settings;
  // By their slots. With no norm, the input has the GEMMs' dtype.
  variable_list tensors;

  bool trains_first_weights(auto any_or_all) const {
    return any_or_all(std::views::iota(0, settings.first_layers()),
                      [&](int i) { return tensors[slot::weight(i)].requires_grad(); });
  }

  // The weights and biases in turn. float32 ones are cast in one launch.
  std::vector<OptionalTensor> load() {
    std::vector<OptionalTensor> loaded;
    bool casts = false;
    for (int i = slot::weight(0); i < slot::weight(settings.layers); ++i) {
      loaded.push_back(if_defined(tensors[i]));
      casts |= tensors[i].defined() && tensors[i].scalar_type() != settings.dtype;
    }
    if (!casts) return loaded;
    const variable_list copies = weight_copies(loaded, settings.dtype);
    for (size_t i = 0; i < copies.size(); ++i) {
      if (copies[i].defined()) loaded[i] = copies[i];
      if (i % 2 == 0) tensors[slot::copy(i / 2)] = copies[i];
    }
    return loaded;
  }

  // With `for_backward`, it leaves what that needs among the tensors.
  variable_list run(bool for_backward) {
    const std::vector<OptionalTensor> loaded = load();
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const OptionalTensor residual = if_defined(std::exchange(tensors[slot::kResidual], {}));
    dense::Tensors operands{tensors[slot::kInput]};
    if (settings.norm)
      std::tie(operands[0], tensors[slot::kStatistics]) = settings.normalize(tensors, for_backward);
    dense::Biases biases;
    for (int i = 0; i < settings.first_layers(); ++i)
      operands.push_back(*loaded[2 * i]), biases.push_back(loaded[2 * i + 1]);
    if (!settings.is_mlp()) return dense::project(operands, biases, residual, settings.config);

    // The norm's backward could write its result again, but an MLP keeps far more anyway.
    if (for_backward && settings.norm && trains_first_weights(std::ranges::any_of))
      tensors[slot::kNormed] = operands[0];
    const dense::Tensors hidden =
        dense::activate(operands, biases, settings.activation, for_backward, settings.config);
    tensors.insert(tensors.end(), hidden.begin() + 1, hidden.end());
    operands = {hidden[0], *loaded.end()[-2]};
    return dense::project(operands, {loaded.back()}, residual, settings.config);
  }
};

struct BranchNode;

class BranchBackward {
 public:
  explicit BranchBackward(AutogradContext* ctx)
      : ctx_(ctx),
        settings_(BranchSettings::from(ctx->saved_data["settings"])),
        types_(ctx),
        saved_(ctx->get_saved_variables()) {}

  variable_list run(variable_list grads) && {
    const bool is_composed = std::ranges::any_of(grads, needs_composition);
    at::Tensor addend;
    if (settings_.forks) addend = std::move(grads.back()), grads.pop_back();
    if (types_.if_needed(slot::kResidual)) found_[slot::kResidual] = grads[0];
    if (settings_.adds_input && types_.if_needed(slot::kInput) && grads[0].defined())
      accumulate(addend, grads[0]);
    if (std::ranges::none_of(grads, &at::Tensor::defined)) {
      found_[slot::kInput] = addend;
    } else if (is_composed) {
      compose(grads, addend);
    } else {
      const BelowAutogradIfOff untracked;
      through_first(settings_.is_mlp() ? through_last(grads[0]) : grads, addend);
    }
    return std::move(found_);
  }

 private:
  using Layers = std::vector<dense::LayerBackward>;

  const at::Tensor& weight(int layer) const {
    const at::Tensor& copy = saved_[slot::copy(layer)];
    return copy.defined() ? copy : saved_[slot::weight(layer)];
  }

  dense::LayerBackward layer(int index, const at::Tensor& grad) const;

  void note_gradients(int first, const Layers& layers, const at::Tensor& input) {
    for (auto& found : dense::layer_gradients(layers, input, settings_.may_join)) {
      std::tie(found_[slot::weight(first)], found_[slot::bias(first)]) = std::move(found);
      ++first;
    }
  }

  // The gradients of the first layers' outputs.
  variable_list through_last(const at::Tensor& grad) {
    const int index = settings_.layers - 1;
    const dense::LayerBackward last = layer(index, grad);
    variable_list found = dense::through_activation(
        {*last.grad, weight(index).t()}, {saved_.begin() + slot::kPre, saved_.end()},
        settings_.activation, last.of_weight.has_value(), settings_.config);
    at::Tensor hidden;
    if (last.of_weight) hidden = std::move(found.back()), found.pop_back();
    note_gradients(index, {last}, hidden);
    return found;
  }

  at::Tensor input_gradient(const Layers& layers, at::ScalarType dtype,
                            const OptionalTensor& addend) const {
    dense::Tensors operands;
    for (size_t i = 0; i < layers.size(); ++i) {
      if (layers[i].grad) operands.push_back(weight(i).t()), operands.push_back(*layers[i].grad);
    }
    std::swap(operands[0], operands[1]);
    return dense::input_gradient(operands, false, dtype, addend, settings_.config);
  }

  void through_first(const variable_list& grads, const at::Tensor& addend) {
    Layers layers;
    for (size_t i = 0; i < grads.size(); ++i) layers.push_back(layer(i, grads[i]));
    const OptionalDType of_input = types_.if_needed(slot::kInput);
    if (settings_.norm) return note_gradients(0, layers, through_norm(layers, addend));
    if (of_input) found_[slot::kInput] = input_gradient(layers, *of_input, if_defined(addend));
    note_gradients(0, layers, saved_[slot::kInput]);
  }

  // Returns the norm's result, if a weight's gradient reads that.
  at::Tensor through_norm(const Layers& layers, const at::Tensor& addend) {
    const at::Tensor& kept = saved_[slot::kNormed];
    const bool renormalizes =
        !kept.defined() && std::ranges::any_of(layers, [](auto& x) { return bool(x.of_weight); });
    const OptionalDType of_input = types_.if_needed(slot::kInput),
                        of_weight = types_.if_needed(slot::kNormWeight),
                        of_bias = types_.if_needed(slot::kNormBias);
    if (!of_input && !of_weight && !of_bias)
      return renormalizes ? std::get<0>(settings_.normalize(saved_, false)) : kept;
    const auto [_, offset, centers] = *settings_.norm;
    const auto [dx, dweight, dbias, normed] = ops::normalize_backward(
        input_gradient(layers, settings_.dtype, {}), saved_[slot::kInput],
        saved_[slot::kStatistics], if_defined(saved_[slot::kNormWeight]),
        if_defined(saved_[slot::kNormBias]), if_defined(addend), offset, centers, of_input,
        of_weight, of_bias, renormalizes ? OptionalDType(settings_.dtype) : std::nullopt);
    if (of_input) found_[slot::kInput] = dx;
    if (of_weight) found_[slot::kNormWeight] = dweight;
    if (of_bias) found_[slot::kNormBias] = dbias;
    return renormalizes ? normed : kept;
  }

  void compose(const variable_list& grads, const at::Tensor& addend) {
    const int count = slot::weight(settings_.layers);
    std::vector<bool> wanted;
    for (int i = 0; i < count; ++i) wanted.push_back(i != slot::kResidual && types_.if_needed(i));
    const std::vector<OptionalTensor> found =
        composed_gradients({saved_.begin(), saved_.begin() + count}, wanted, grads, settings_.norm,
                           settings_.activation, settings_.dtype);
    for (int i = 0; i < count; ++i) {
      if (wanted[i]) found_[i] = or_undefined(found.at(i));
    }
    if (addend.defined()) accumulate(found_[slot::kInput], addend);
  }

  AutogradContext* ctx_;
  BranchSettings settings_;
  GradientTypes types_;
  variable_list saved_, found_ = variable_list(slot::kGiven + 1);
};

struct BranchNode : torch::autograd::Function<BranchNode> {
  static constexpr bool is_traceable = true;
  using Given = const OptionalTensor&;

  static variable_list forward(AutogradContext* ctx, Given input, Given residual, Given norm_weight,
                               Given norm_bias, Given w0, Given b0, Given w1, Given b1, Given w2,
                               Given b2, BranchForward* call) {
    variable_list outputs = call->run(true);
    ctx->set_materialize_grads(false);
    ctx->save_for_backward(std::move(call->tensors));
    ctx->saved_data["types"] =
        GradientTypes::stored({input, residual, norm_weight, norm_bias, w0, b0, w1, b1, w2, b2});
    ctx->saved_data["settings"] = call->settings.stored();
    if (call->settings.forks) outputs.push_back(*input);
    return outputs;
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    return BranchBackward(ctx).run(grads);
  }
};

dense::LayerBackward BranchBackward::layer(int index, const at::Tensor& grad) const {
  if (!grad.defined()) return {};
  const OptionalDType of_weight = types_.if_needed(slot::weight(index));
  return {
      grad.scalar_type() == settings_.dtype ? grad : grad.to(settings_.dtype),
      grad,
      of_weight,
      types_.if_needed(slot::bias(index)),
      is_transposed(weight(index)),
      of_weight ? total_behind<BranchNode>(ctx_, types_.edge(slot::weight(index))) : at::Tensor()};
}

}  // namespace

std::vector<at::Tensor> branch(const at::Tensor& input, const OptionalTensor& residual,
                               const OptionalTensor& norm_weight, const OptionalTensor& norm_bias,
                               const dense::Tensors& weights, const dense::Biases& biases,
                               const BranchParts& parts, bool may_join) {
  const auto& [norm, activation, dtype, config, forks] = parts;
  const int layers = weights.size();
  TORCH_CHECK(layers > int(!activation.empty()) && layers <= slot::kLayers &&
                  biases.size() == weights.size(),
              "torchlass: a branch cannot have ", layers, " weights and ", biases.size(),
              " biases");
  const bool adds_input = residual && residual->is_same(input);
  BranchForward call{
      {layers, norm, activation, config, dtype, forks && input.requires_grad(), may_join,
       adds_input},
      {input, or_undefined(residual), or_undefined(norm_weight), or_undefined(norm_bias)}};
  variable_list& tensors = call.tensors;
  tensors.resize(slot::kPre);
  for (int i = 0; i < layers; ++i)
    tensors[slot::weight(i)] = weights[i], tensors[slot::bias(i)] = or_undefined(biases[i]);

  const bool is_recorded = std::ranges::any_of(tensors, any_requires_grad<at::Tensor>);
  if (is_recorded && !(norm && input.requires_grad()) &&
      !call.trains_first_weights(std::ranges::all_of)) {
    return {};
  }
  // A second derivative reaches the graph through the cast that is saved.
  if (!norm && input.scalar_type() != dtype) tensors[slot::kInput] = input.to(dtype);
  const auto given = [&](int position) { return if_defined(tensors[position]); };
  // Compiled autograd needs a gradient along every edge, so one tensor gets one edge.
  const OptionalTensor other = adds_input ? std::nullopt : residual;
  variable_list outputs =
      is_recorded ? BranchNode::apply(OptionalTensor(input), other, norm_weight, norm_bias,
                                      given(slot::weight(0)), given(slot::bias(0)),
                                      given(slot::weight(1)), given(slot::bias(1)),
                                      given(slot::weight(2)), given(slot::bias(2)), &call)
                  : call.run(false);
  if (forks && !(is_recorded && call.settings.forks)) outputs.push_back(input);
  return outputs;
}

void set_composed_gradients(ComposedGradients function) {
  composed_gradients = std::move(function);
}

}  // namespace torchlass::binding
