#include "model_config/section.h"

#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "core/status.h"
#include "text/document.h"

namespace kvtier::internal {
namespace {

std::string WordOf(const nlohmann::json& value) {
  return absl::AsciiStrToLower(absl::StripAsciiWhitespace(TextOf(value)));
}

bool IsOff(const nlohmann::json& value) {
  if (!value.is_string()) return value.empty();
  const std::string word = WordOf(value);
  return word.empty() || word == "false" || word == "0" || word == "0.0";
}

}  // namespace

struct Section::Object {
  std::shared_ptr<const Document> document;
  Field field;
  std::shared_ptr<absl::Status> status;
  std::set<std::string> read{};
  std::shared_ptr<Object> defaults{};
};

struct Section::Value {
  const Object* owner;
  Field field;
};

absl::StatusOr<Section> Section::Parse(std::string text, std::string file) {
  KVTIER_ASSIGN_OR_RETURN(Document parsed, Document::Parse(std::move(text), std::move(file), 1));
  const auto document = std::make_shared<const Document>(std::move(parsed));
  return Section(std::make_shared<Object>(
      Object{document, document->root(), std::make_shared<absl::Status>()}));
}

absl::Status Section::status() const { return *objects_.front()->status; }

void Section::Fail(absl::string_view key, absl::string_view cause) const {
  const Object& own = *objects_.front();
  const std::optional<Value> value = Look({key});
  const bool is_default = value && value->owner->document != own.document;
  own.status->Update(own.document->Error(
      value && !is_default ? value->field : own.field,
      absl::StrCat(key.substr(0, 80),
                   is_default ? ", which this model_type sets by default, " : " ", cause)));
}

void Section::AddDefaults(absl::string_view defaults) const {
  if (defaults.empty()) return;
  const std::string members = absl::StrReplaceAll(defaults, {{"=", R"(":")"}, {" ", R"(",")"}});
  Chain().back()->defaults =
      Parse(absl::StrCat(R"({")", members, R"("})"), "defaults").value().objects_.front();
}

Section Section::Over(const Section& base) const {
  Section both = *this;
  both.objects_.insert(both.objects_.end(), base.objects_.begin(), base.objects_.end());
  return both;
}

std::vector<Section::Object*> Section::Chain() const {
  std::vector<Object*> chain;
  for (const std::shared_ptr<Object>& first : objects_) {
    for (Object* each = first.get(); each != nullptr; each = each->defaults.get()) {
      chain.push_back(each);
    }
  }
  return chain;
}

std::optional<Section::Value> Section::Look(Keys keys) const {
  const std::vector<Object*> chain = Chain();
  for (Object* object : chain) {
    for (const absl::string_view key : keys) object->read.emplace(key);
  }
  for (const Object* object : chain) {
    bool is_null = false;
    for (const absl::string_view name : keys) {
      const std::string key(name);
      const absl::StatusOr<std::optional<Field>> field = object->document->Find(object->field, key);
      object->status->Update(field.status());
      if (field.ok() && field->has_value()) return Value{object, **field};
      is_null |= object->field.value->contains(key);
    }
    if (is_null) break;
  }
  return std::nullopt;
}

std::optional<std::string> Section::Find(Keys keys) const {
  const std::optional<Value> value = Look(keys);
  if (!value) return std::nullopt;
  return value->field.name;
}

int Section::ToWhole(const Value& value, int low, int high) const {
  const absl::StatusOr<int64_t> whole = value.owner->document->Whole(value.field, low, high);
  objects_.front()->status->Update(whole.status());
  return static_cast<int>(whole.value_or(low));
}

std::optional<int> Section::Whole(Keys keys, int low, int high) const {
  const std::optional<Value> value = Look(keys);
  if (!value) return std::nullopt;
  return ToWhole(*value, low, high);
}

std::optional<int> Section::Agreed(Keys keys, int low, int high) const {
  const std::optional<Value> first = Look(keys);
  if (!first) return std::nullopt;
  const int whole = ToWhole(*first, low, high);
  for (const absl::string_view key : keys) {
    const std::optional<Value> other = Look({key});
    if (other && other->owner == first->owner && ToWhole(*other, low, high) != whole) {
      Fail(key, absl::StrCat("differs from ", first->field.name, ", another name for the same"));
    }
  }
  return whole;
}

int Section::Required(Keys keys, int low, int high) const {
  const std::optional<int> whole = Whole(keys, low, high);
  if (!whole) Fail(*keys.begin(), "is missing");
  return whole.value_or(low);
}

double Section::Factor(absl::string_view key) const {
  double factor = 0;
  if (absl::SimpleAtod(Word({key}), &factor) && factor > 0 && factor <= kMaxDimension)
    return factor;
  Fail(key, absl::StrCat("must be a number above 0, and at most ", kMaxDimension));
  return 1;
}

std::optional<bool> Section::Flag(Keys keys) const {
  const std::optional<Value> value = Look(keys);
  if (!value) return std::nullopt;
  const std::string word = WordOf(*value->field.value);
  if (word == "true" || word == "1") return true;
  if (word != "false" && word != "0") Fail(value->field.name, "must be true or false");
  return false;
}

std::string Section::Word(Keys keys) const {
  const std::optional<Value> value = Look(keys);
  return value ? WordOf(*value->field.value) : "";
}

std::optional<std::vector<int>> Section::Wholes(Keys keys, int low, int high) const {
  const std::optional<Value> list = Look(keys);
  if (!list) return std::nullopt;
  if (!list->field.value->is_array()) Fail(list->field.name, "must be a list");
  std::vector<int> wholes;
  for (const nlohmann::json& item : *list->field.value) {
    const Field field{"an entry of " + list->field.name, &item, list->field.line};
    const std::string word = WordOf(item);
    const bool is_flag = low == 0 && high == 1 && (word == "true" || word == "false");
    wholes.push_back(is_flag ? word == "true" : ToWhole({list->owner, field}, low, high));
    if (!status().ok()) break;
  }
  return wholes;
}

std::optional<std::vector<std::string>> Section::Words(Keys keys) const {
  const std::optional<Value> list = Look(keys);
  if (!list) return std::nullopt;
  std::vector<std::string> words;
  if (list->field.value->is_array()) {
    for (const nlohmann::json& item : *list->field.value) words.push_back(WordOf(item));
  } else {
    for (const char letter : WordOf(*list->field.value)) words.emplace_back(1, letter);
  }
  return words;
}

Section Section::Inside(const Value& value) const {
  return Section(std::make_shared<Object>(
      Object{value.owner->document, value.field, objects_.front()->status}));
}

std::optional<Section> Section::Enter(Keys keys) const {
  const std::optional<Value> value = Look(keys);
  if (!value) return std::nullopt;
  if (value->field.value->is_object()) return Inside(*value);
  Fail(value->field.name, "must be an object");
  return std::nullopt;
}

std::vector<Section> Section::Items(absl::string_view key) const {
  const std::optional<Value> list = Look({key});
  if (!list) return {};
  std::vector<Section> items;
  for (const nlohmann::json& item : *list->field.value) {
    if (!list->field.value->is_array() || !item.is_object()) {
      Fail(key, "must be a list of objects");
      return {};
    }
    items.push_back(Inside({list->owner, {list->field.name, &item, list->field.line}}));
  }
  return items;
}

void Section::Ignore(absl::string_view keys) const {
  for (Object* object : Chain()) {
    for (const absl::string_view key : absl::StrSplit(keys, ' ')) object->read.emplace(key);
  }
}

std::vector<std::string> Section::Unread() const {
  std::vector<std::string> unread;
  std::set<std::string> seen;
  for (const Object* object : Chain()) {
    for (const auto& [key, value] : object->field.value->items()) {
      if (seen.insert(key).second && !object->read.contains(key) && !IsOff(value)) {
        unread.push_back(key);
      }
    }
  }
  return unread;
}

}  // namespace kvtier::internal
