// Tests reading data sets as JSON, CSV and plain text.

#include "text/dataset.h"

#include <fmt/core.h>

#include <random>

#include "base/limits.h"
#include "base/strings.h"
#include "byte_model.h"

namespace shardfit::test {
namespace {

using namespace std::string_literals;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

std::string replaced(std::string_view text, char from, std::string_view to) {
  const std::vector<std::string_view> parts = split(text, from);
  return join({parts.begin(), parts.end()}, to);
}

class DatasetTest : public testing::Test, protected ByteModel {
 protected:
  std::vector<std::string> read(const std::string& name, std::string_view bytes,
                                int64_t max_length = 1'000'000) {
    const auto reader =
        text::open_dataset(folder.write(name, bytes), prompt_encoder, max_length, reporter);
    std::vector<std::string> samples;
    while (const auto sample = reader->next()) samples.push_back(to_text(sample->ids));
    EXPECT_FALSE(reader->next());
    return samples;
  }

  std::string load_error(const std::string& name, std::string_view bytes) {
    return error_of([&] { read(name, bytes); });
  }
};

TEST_F(DatasetTest, FilesAsPeopleSaveThemGiveTheCleanRows) {
  const std::pair<const char*, const char*> files[] = {
      {"a.jsonl", "{\"text\": \"a, b\"}\n{\"text\": \"c\\nd\"}"},
      {"lines.JSON", "\n {\"text\": \"a, b\"} \n\n\t\n{\"text\": \"c\\nd\"}\n\n"},
      {"joined.ndjson", "{\"text\": \"a, b\"}\n\xEF\xBB\xBF{\"text\": \"c\\nd\"}\n"},
      {"gap.jsonl", "{\"text\": \"a, b\"}\n\xEF\xBB\xBF\n{\"text\": \"c\\nd\"}\n"},
      {"joined.csv", "text\n\"a, b\"\n\xEF\xBB\xBFtext\n\"c\nd\""},
      {"wide.csv", "id,text\n1,\"a, b\"\nid,text\n2,\"c\nd\""},
      {"a.json", "\n[\n {\n  \"text\": \"a, b\"\n },\n {\"text\": \"c\\nd\", \"x\": {}}\n]\n"},
      {"array.jsonl", R"([{"text":"a, b"},{"text":"c\nd"}])"},
      {"a.csv", "text\n\"a, b\"\n\"c\nd\""},
      {"blanks.CSV", "\n,\n\"id\",\" Text \"\n1,\"a, b\"\n\n,\n \n2,\"c\nd\"\n\n"},
      {"semicolons.csv", "name, full;TEXT\nx;a, b\ny;\"c\nd\"\n"},
      {"tabs.csv", "\ttext\n0\ta, b\n1\t\"c\nd\"\n"},
      {"padded.csv", "id, text\n1, \"a, b\"\n2, \"c\nd\" \nTotal, \n"},
      {"a.tsv", "id\ttext\n1\ta, b\n2\t\"c\nd\"\n"},
      {"excel.csv", "sep=;\nid;text\n1;a, b\n2;\"c\nd\"\n"},
      {"one column.csv", "\"SEP=;\"\ntext\na, b\n\"c\nd\"\n"}};
  for (const auto& [name, clean] : files) {
    for (const char* line_end : {"\n", "\r\n", "\r"}) {
      for (const char* mark : {"", "\xEF\xBB\xBF"}) {
        EXPECT_THAT(read(name, mark + replaced(clean, '\n', line_end)),
                    ElementsAre("<s>a, b", "<s>c\nd"))
            << name;
      }
    }
  }
  EXPECT_THAT(warnings, IsEmpty());
}

TEST_F(DatasetTest, ARowIsTruncatedToTheMaxLength) {
  EXPECT_THAT(read("a.csv", "text\nabcdef\na\n", 3), ElementsAre("<s>ab", "<s>a"));
  EXPECT_THAT(error_of([&] { read("a.txt", "a", 0); }), HasSubstr("at least 1 token"));
}

TEST_F(DatasetTest, CsvHoldsEveryKindOfRow) {
  EXPECT_THAT(read("a.csv",
                   "text,prompt,completion,input_ids,messages\n"
                   " a ,,,,\n"
                   ",a,b,,\n"
                   ",,,\"[97, 98]\",\n"
                   R"(,,,,"[{""role"": ""user"", ""content"": ""a""}]")"),
              ElementsAre("<s> a ", "<s>[user]a[assistant]b", "ab", "<s>[user]a"));
  EXPECT_THAT(read("a.csv", "id,text\n1,\n2,007\n"), ElementsAre("<s>007"));
  EXPECT_THAT(read("a.csv", "text\na;text\n"), ElementsAre("<s>a;text"));
}

TEST_F(DatasetTest, ATitleThatNamesAColumnIsNoHeader) {
  for (const char* bytes : {"Text;;\nid;prompt;completion\n1;a;b\n", "Prompt\nprompt\na\n"})
    EXPECT_THAT(load_error("a.csv", bytes), HasSubstr("remove the title above it"));
  EXPECT_THAT(read("a.csv", "text\na\ntext\n"), ElementsAre("<s>a", "<s>text"));
}

TEST_F(DatasetTest, ANoBreakSpaceInTheHeaderIsNamed) {
  EXPECT_THAT(load_error("a.csv", "text\u00A0\na\n"), HasSubstr("U+00A0"));
}

TEST_F(DatasetTest, ASpaceWithinAQuotedTitleIsNoPadding) {
  EXPECT_THAT(read("a.csv", "\"name, full\",text\nx, a \n"), ElementsAre("<s> a "));
}

TEST_F(DatasetTest, CsvHasLabelsForTokensAndIgnoresThoseOfAClass) {
  const auto path = folder.write("a.csv",
                                 "Labels,input_ids,text\n"
                                 "\"[-100, 98]\",\"[97, 98]\",\n"
                                 "1,\"[97, 98]\",\n"
                                 "['spam'],,a\n");
  const auto reader = text::open_dataset(path, prompt_encoder, 8, reporter, text::RowUse::train);
  EXPECT_THAT(reader->next()->loss_mask, ElementsAre(false, true));
  EXPECT_THAT(reader->next()->loss_mask, IsEmpty());
  EXPECT_EQ(to_text(reader->next()->ids), "<s>a");
}

TEST_F(DatasetTest, TurnsPastTheMaxLengthAreNotRenderedOneByOne) {
  folder.write("chat_template.jinja",
               "{% if 4 < messages | length < 8 %}{{ raise_exception('past the cut') }}{% endif %}"
               "{% for m in messages %}{{ m.content }}{% endfor %}");
  const std::vector<std::string> turns(
      4, R"({"role": "user", "content": "q"}, {"role": "assistant", "content": "a"})");
  const auto path = folder.write("a.jsonl", R"({"messages": [)" + join(turns, ", ") + "]}");
  const auto reader = text::open_dataset(path, prompt_encoder, 3, reporter, text::RowUse::train);
  EXPECT_THAT(reader->next()->loss_mask, ElementsAre(false, true));
}

TEST_F(DatasetTest, AQuoteWithinACellIsText) {
  EXPECT_THAT(read("a.csv", "text,id\n5\" long,1\n\"a \"\"b\"\"\",2\nsay \"c\",3"),
              ElementsAre("<s>5\" long", "<s>a \"b\"", "<s>say \"c\""));
  EXPECT_THAT(read("a.tsv", "id\ttext\n1\t5\" long\n2\t6\"\n"),
              ElementsAre("<s>5\" long", "<s>6\""));
}

TEST_F(DatasetTest, AQuoteThatMayMergeTheLinesOfATsvIsRefused) {
  for (const char* bytes : {"text\n\"a\nb\nc\"\n", "prompt\tcompletion\n\"a\tb\nc\"\td\n",
                            "id\ttext\n1\t\"a\n\n2\tb\"\n"}) {
    EXPECT_THAT(load_error("a.tsv", bytes),
                HasSubstr("line 2 has a cell that starts with a quote"));
  }
  EXPECT_THAT(read("a.tsv", "text\n\"a\n\"\"b\"\n\"c\nd\"\n"), ElementsAre("<s>a\n\"b", "<s>c\nd"));
}

TEST_F(DatasetTest, CsvColumnsThatChangeTrainingAreFollowedOrRefused) {
  const auto first = [&](std::string_view bytes) {
    return text::open_dataset(folder.write("a.csv", bytes), prompt_encoder, 99, reporter,
                              text::RowUse::train)
        ->next()
        .value();
  };
  EXPECT_EQ(to_text(first("Prompt,Response\na,b\n").ids), "<s>[user]a[assistant]b");
  EXPECT_THAT(first("input_ids,completion_mask\n\"[1,2]\",\"[0,1]\"\n").loss_mask,
              ElementsAre(false, true));
  EXPECT_THAT(error_of([&] { first("system,prompt,completion\na,b,c\n"); }),
              HasSubstr("no system turns"));
  EXPECT_THAT(error_of([&] { first("text,weight\na,0\n"); }),
              HasSubstr("does not support 'weight'"));
}

TEST_F(DatasetTest, PlainTextIsCutIntoWholeWindowsThatStartWithTheBos) {
  EXPECT_THAT(read("a.txt", "abcdefgh", 4), ElementsAre("<s>abc", "<s>def"));
  EXPECT_THAT(read("a.txt", "<s>abcdef", 4), ElementsAre("<s>abc", "<s>def"));
  EXPECT_THAT(read("a.txt", "ab", 4), ElementsAre("<s>ab"));
  EXPECT_THAT(read("a.TXT", "\xEF\xBB\xBF a\r\n\r\nb\r"), ElementsAre("<s> a\n\nb\n"));
  EXPECT_THAT(warnings, IsEmpty());
}

TEST_F(DatasetTest, AFormatInDoubtIsAnnounced) {
  EXPECT_THAT(read("rows", R"({"text": "a"})"), ElementsAre("<s>a"));
  EXPECT_THAT(read("rows.dat", "[\n {\n \"text\": \"a\"}]"), ElementsAre("<s>a"));
  EXPECT_THAT(read("wiki.raw", "[1] {a}"), ElementsAre("<s>[1] {a}"));
  EXPECT_THAT(read("rows.txt", R"({"text": "a"})"), ElementsAre(R"(<s>{"text": "a"})"));
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("rows is read as JSON rows"),
                                    HasSubstr("rows.dat is read as JSON rows"),
                                    HasSubstr("wiki.raw is read as plain text"),
                                    HasSubstr("rows.txt starts like JSON")));
}

TEST_F(DatasetTest, AnErrorNamesTheLineAndTheCause) {
  const std::array<std::string, 3> cases[] = {
      {"a.jsonl", "\n", "a.jsonl has no rows"},
      {"a.json", "[ ]", "a.json has no rows"},
      {"a.csv", "", "a.csv has no rows"},
      {"a.csv", "text\n", "a.csv has no rows"},
      {"a.txt", "", "a.txt has no text"},
      {"a.txt", "version https://git-lfs.github.com/spec/v1\n", "a.txt is a Git LFS pointer"},
      {"a.json", "{\n \"text\": \"a\"\n}", "line 1 is not a row: JSON Lines has one whole object"},
      {"a.json", "[{\"text\": \"a\"},\n{\"text\": 1}]", "line 2 (row 2): 'text' must be a string"},
      {"a.json", "[{\"text\": \"a\"}\n{\"text\": \"b\"}]", "line 2: the JSON array needs ','"},
      {"a.json", "[{\"text\": \"a\"},\n]", "line 2: the JSON array needs a row"},
      {"a.json", "[\"a\"]", "line 1: the JSON array needs a row"},
      {"a.json", "[{\"text\": \"a\"}", "but the file ends"},
      {"a.json", "[{\"text\": \"a", "line 1 (row 1) is not valid JSON"},
      {"a.json", "[{\"text\": \"a\"}]\n[]", "line 2: the JSON array needs nothing after"},
      {"a.json", "[{\"x\":" + std::string(200, '['), "limit of 128 levels"},
      {"a.csv", "My samples\n\ntext\na\n", "line 1 must be a header"},
      {"a.csv", "question,answer\na,b\n", "not 'question, answer'"},
      {"a.csv", "text,Text\na,b\n", "line 1 has two columns named 'text'"},
      {"a.csv", "text\n\"a\nb\"\nc, d\n", "line 4 has 2 cells, but the header has 1"},
      {"a.csv", "text,id\na\n", "line 2 has 1 cells"},
      {"a.csv", "text\n\"a 5\" nail\n", "line 2 has a stray quote"},
      {"a.csv", "id,text\n1, \"a\"\n", "line 2 has a stray quote"},
      {"a.csv", "text\n\"a\nb\n", "line 2 opens a quote that is never closed"},
      {"a.csv", "messages\n[{'role': 'user'}]\n", "line 2: 'messages' is not valid JSON"},
      {"a.csv", "text\n" + std::string(20'000, ','), "limit of 16384 columns"},
      {"a.csv", "text\na\ncaf\xe9\n", "line 3 is not UTF-8"},
      {"a.txt", "a\n\xF0\x9F", "line 2 is not UTF-8"}};
  for (const auto& [name, bytes, message] : cases) {
    EXPECT_THAT(load_error(name, bytes), AllOf(HasSubstr(name), HasSubstr(message)));
  }
}

TEST_F(DatasetTest, Utf16AndBinaryFilesAreRefusedInEveryFormat) {
  for (const char* name : {"a.jsonl", "a.json", "a.csv", "a.txt", "a.gz"}) {
    for (const std::string& bytes : {"\xFF\xFE{\0"s, "{\0\"\0"s, "\0[\0{"s, "\x1F\x8B\x08\0"s}) {
      EXPECT_THAT(load_error(name, bytes), HasSubstr("line 1 is not UTF-8 text")) << name;
    }
  }
}

TEST_F(DatasetTest, ASampleKnowsItsLocation) {
  const auto second = [&](const std::string& name, std::string_view bytes) {
    const auto reader = text::open_dataset(folder.write(name, bytes), prompt_encoder, 2, reporter);
    reader->next();
    return reader->next().value().where.substr(folder.path().string().size() + 1);
  };
  EXPECT_EQ(second("a.csv", "text\n\"a\nb\"\n\nc"), "a.csv line 5");
  EXPECT_EQ(second("a.json", R"([{"text": "a"}, {"text": "b"}])"), "a.json line 1 (row 2)");
  EXPECT_EQ(second("a.txt", "abcd"), "a.txt window 2");
}

// The texts are full of what the formats use as syntax, and the files span several reads.
TEST_F(DatasetTest, RandomTextsSurviveEveryFormat) {
  constexpr std::array kPieces = {"a",  " ", "\"", "\\", ",", ";", "\t",
                                  "\n", "{", "}",  "]",  "é", "😀"};
  std::mt19937 random(1);
  for (int round = 0; round < 3; ++round) {
    std::vector<std::string> expected;
    std::vector<std::string> objects;
    std::string csv = "id,text\n";
    std::string plain;
    while (plain.size() < 150 * kKiB) {
      std::string text;
      for (size_t n = 1 + random() % (size_t{1} << random() % 15); n > 0; --n) {
        text += kPieces[random() % kPieces.size()];
      }
      expected.push_back("<s>" + text);
      objects.push_back(Json(Json::Object{{"text", text}}).dump());
      csv += fmt::format("{},\"{}\"\n", objects.size(), replaced(text, '"', "\"\""));
      plain += text;
    }
    const auto saved = [&](std::string_view text) {
      return replaced(text, '\n', std::array{"\n", "\r\n", "\r"}[round]);
    };
    EXPECT_TRUE(read("a.jsonl", saved(join(objects, "\n"))) == expected);
    EXPECT_TRUE(read("a.json", saved("[" + join(objects, ",\n") + "]")) == expected);
    EXPECT_TRUE(read("a.csv", saved(csv)) == expected);
    std::string windows;
    for (const std::string& window : read("a.txt", saved(plain), 8)) windows += window.substr(3);
    EXPECT_TRUE(windows == plain.substr(0, plain.size() / 7 * 7));
  }
}

}  // namespace
}  // namespace shardfit::test
